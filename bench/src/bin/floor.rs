//! `floor LISTEN MEMBER`: the least that a relay can do. It waits, reads once and writes once, with no cipher and no
//! parsing. Its writes block, which is why it is no proxy.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::rc::Rc;

use anyhow::{Result, bail};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

const LISTENER: u64 = u64::MAX;

fn main() -> Result<()> {
    let [_, listen, member] = &Vec::from_iter(std::env::args())[..] else { bail!("usage: floor LISTEN MEMBER") };
    let (listener, epoll) = (TcpListener::bind(listen)?, Epoll::new(EpollCreateFlags::empty())?);
    epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
    let key = |socket: &TcpStream| socket.as_raw_fd() as u64;
    let mut directions = HashMap::<u64, [Rc<TcpStream>; 2]>::new();
    let (mut events, mut buffer) = ([EpollEvent::empty(); 64], vec![0; 256 * 1024]);
    loop {
        let count = epoll.wait(&mut events, EpollTimeout::NONE)?;
        let mut is_called = false;
        for event in &events[..count] {
            is_called |= event.data() == LISTENER;
            let Some([from, to]) = directions.get(&event.data()) else { continue };
            let length = (&**from).read(&mut buffer).unwrap_or(0);
            if length == 0 || (&**to).write_all(&buffer[..length]).is_err() {
                [key(from), key(to)].iter().for_each(|key| _ = directions.remove(key));
            }
        }
        // Last, so that no event of a closed socket is taken for a new one's.
        if is_called {
            let [app, member] = [listener.accept()?.0, TcpStream::connect(member)?].map(Rc::new);
            for [from, to] in [[app.clone(), member.clone()], [member, app]] {
                from.set_nodelay(true)?;
                epoll.add(&*from, EpollEvent::new(EpollFlags::EPOLLIN, key(&from)))?;
                directions.insert(key(&from), [from, to]);
            }
        }
    }
}
