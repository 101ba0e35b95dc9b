"""What a run tells its user: progress.png, the model card, the upload, and the closing lines."""
