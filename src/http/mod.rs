//! Limiting HTTP requests.
