//! Keeps each ReplicationController at its number of pods.
