"""The worker confines itself before it parses anything, with Landlock and seccomp."""
