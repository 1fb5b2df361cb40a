//! The commands that people run to see what is going on, and the table that they print.

pub mod check;
pub mod doctor;
pub mod grants;
pub mod kubectl;
mod report;
pub mod tap;
mod verdict;
