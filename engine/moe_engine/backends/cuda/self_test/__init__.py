"""Runs the kernels that a model uses against the CPU's results, before they serve anyone.

`survey` lists a check for each distinct op of the model, the `*_checks` say what each one feeds a
`bench`, `comparison` runs them on both devices, and `verdict` remembers the outcome.
"""
