"""Customer service with a simulated user, after tau^2-bench (Barres et al. 2025)."""
