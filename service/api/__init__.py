"""The REST routes: thin, over the look-up of winners and the store."""
