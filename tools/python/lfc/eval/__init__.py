"""`lfc eval`: perplexity, and the tasks of lm-evaluation-harness."""
