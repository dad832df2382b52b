"""`auto_resume`: unmodified Lightning and Hugging Face trainers go on where they were."""
