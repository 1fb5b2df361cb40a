//! The commands that people run to see what is going on, and the table that they print.

pub mod doctor;
pub mod report;
pub mod tap;
