"""Works out the edit in the user's code that ends a mismatch. It never guesses."""
