"""Records of the model at work: who wants which, taking them from steps, and handing them out."""
