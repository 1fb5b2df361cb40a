//! The two ends of a connection.

use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    App,
    Member,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::App, Self::Member];

    pub fn other(self) -> Self {
        match self {
            Self::App => Self::Member,
            Self::Member => Self::App,
        }
    }
}

/// One value for each side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sides<T> {
    pub app: T,
    pub member: T,
}

impl<T> Sides<T> {
    /// One side's value, and then the other's.
    pub fn starting_with(&mut self, side: Side) -> (&mut T, &mut T) {
        match side {
            Side::App => (&mut self.app, &mut self.member),
            Side::Member => (&mut self.member, &mut self.app),
        }
    }
}

impl<T> Index<Side> for Sides<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        match side {
            Side::App => &self.app,
            Side::Member => &self.member,
        }
    }
}

impl<T> IndexMut<Side> for Sides<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        self.starting_with(side).0
    }
}
