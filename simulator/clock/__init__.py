"""The time model. docs/time_model.md gives the source of each mechanism and constant."""
