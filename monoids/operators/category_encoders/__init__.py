"""The encoders of the category_encoders library."""
