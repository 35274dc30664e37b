"""The one-shot methods: which settings train next, and which candidate is best."""
