"""The page in the browser. It starts the commands as a user would, and reads the folders that they write."""
