"""What edgespec reads from its user and keeps on disk: settings, units, paths, profiles and the model cache."""
