"""The REST routes: thin, over the library of winners and the store."""
