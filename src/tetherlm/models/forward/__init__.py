"""Running a model, with every patch to it and the check of that patch."""
