"""From files to records, and from text to token files. It knows nothing of chats."""
