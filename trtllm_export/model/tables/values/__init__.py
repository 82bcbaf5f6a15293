"""The derived values that a table's config can name, a module for each subject."""
