"""Random forests, gradient boosting and C5.0 boosting, each a loop around `TreeGrower`."""
