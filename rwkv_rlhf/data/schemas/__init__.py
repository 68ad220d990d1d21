"""Works out what the columns of a row mean, and turns rows into records."""
