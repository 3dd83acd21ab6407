"""ASDF's five text transformations. The caller supplies the masked language model."""
