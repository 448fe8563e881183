"""All that runs in a rank or needs torch. Importing this package alone does not load torch."""
