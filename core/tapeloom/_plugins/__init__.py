"""Finding plugins, and naming, saving and migrating the things that they register."""
