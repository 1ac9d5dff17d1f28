"""What several tasks share: settings, run folders, averaged weights and decoding files."""
