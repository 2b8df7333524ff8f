"""Statistics, figures and reports, from what runs and studies leave on disk."""
