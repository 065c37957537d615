"""What `make fuzz` runs, by name."""

from tests.support.fuzzing import bodies, model_files, replies, user_files

TARGETS = {
    "gguf": model_files.Gguf,
    "model": model_files.Model,
    "draft": model_files.Draft,
    "projector": model_files.Projector,
    "tokens": model_files.Tokens,
    "suite": user_files.Suite,
    "checkpoint": user_files.Checkpoint,
    "config": user_files.Config,
    "manifests": user_files.Manifests,
    "calls": replies.Calls,
    "schemas": replies.Schemas,
    "markdown": replies.Markdown,
    "request": bodies.Request,
}
