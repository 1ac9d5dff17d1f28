"""Commands that inspect files, write reports, and start and check plugins."""
