//! Admission, victims, constraints and wait estimates, as pure functions.
