"""Other trainers' configs and commands, translated at the door into this one's options."""
