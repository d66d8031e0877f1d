"""Moving, casting and pinning a batch, and the copy path to an accelerator."""
