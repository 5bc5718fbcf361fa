"""Private. Translates the command lines of other tools into glmtune's own."""
