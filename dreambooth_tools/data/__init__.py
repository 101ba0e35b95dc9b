"""From the user's folders to subjects, photos, captions and crops."""
