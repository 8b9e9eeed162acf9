"""Shows a plan in sentences, in tables, as JSON, as a web page and as a starting config."""
