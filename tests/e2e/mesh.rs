//! Beside a stand-in for a mesh's proxy, which has a uid of its own and takes all outbound TCP.

use crate::capture::BACKENDS;
use crate::lab::{Cluster, Lab, POD_IP, Process, Sidecar, eventually, sh, spawn, write};

const PROXY: &str = "
import asyncio, socket, struct
async def copy(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    except OSError:
        pass
    writer.close()
hops = iter(range(100))
async def serve(reader, writer):
    port, host = struct.unpack('!2xH4s8x', writer.get_extra_info('socket').getsockopt(0, 80, 16))
    if port == 2379:
        print('hop', next(hops), flush=True)
    onward = await asyncio.open_connection(socket.inet_ntoa(host), port)
    await asyncio.gather(copy(reader, onward[1]), copy(onward[0], writer))
async def main():
    server = await asyncio.start_server(serve, '127.0.0.1', 15001)
    print('ready', flush=True)
    await server.serve_forever()
asyncio.run(main())";

fn mesh_proxy() -> Process {
    write("mesh.py", PROXY);
    let proxy = spawn("setpriv --reuid 1337 --regid 1337 --clear-groups python3 mesh.py");
    proxy.wait_for("ready");
    sh("nat='iptables -t nat'; $nat -N MESH
        $nat -A MESH -m owner --uid-owner 1337 -j RETURN; $nat -A MESH -d 127.0.0.1 -j RETURN
        $nat -A MESH -p tcp -j REDIRECT --to-ports 15001; $nat -A OUTPUT -p tcp -j MESH")
    .ok();
    proxy
}

#[test]
fn a_socket_with_an_exempt_mark_is_not_captured() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let dial = |mark: u32| {
        let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::Mark, &mark).unwrap();
        socket.connect(&Cluster::address(0).parse::<std::net::SocketAddr>().unwrap().into()).is_ok()
    };
    for backend in BACKENDS {
        let init = format!("etcd-sidecar init --backend {backend} --exempt-marks 0x539/0xfff,7");
        assert!(sh(&format!("{init}; {init}")).ok().contains("already in place"));
        // No sidecar runs, so a captured connection is refused.
        assert_eq!([0x1539, 7, 0x107, 0].map(dial), [true, true, false, false]);
    }
    let watcher = spawn("etcd-sidecar init --watch --exempt-marks 0x539/0xfff");
    watcher.wait_for("watching the rules");
    assert_eq!([0x1539, 7].map(dial), [true, false]);
    sh("etcd-sidecar init --exempt-marks 0").fails_with_one_line(&["a mark above 0"]);
}

#[test]
fn a_caller_that_the_proxy_passes_on_is_not_inside_the_pod() {
    let lab = Lab::new();
    let _sidecar = lab.sidecar("");
    let through_the_mesh = |path| sh(&format!("curl -fsS --interface 127.0.0.6 http://{POD_IP}:15380/{path}"));
    through_the_mesh("metrics").ok();
    assert!(through_the_mesh("settings").fails().contains("403"));

    sh("etcd-sidecar probe 15380 /readyz; etcd-sidecar init --remove").ok();
    eventually(|| sh("! etcd-sidecar probe 15380 /readyz && etcd-sidecar probe 15380 /healthz").result());
}

#[test]
fn the_first_return_is_refused_as_a_loop_with_the_fix() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let mesh = mesh_proxy();
    let sidecar = lab.sidecar("");
    sh("curl -fsS $M0/version").fails();
    assert_eq!(mesh.output().matches("hop ").count(), 1);
    sidecar.expect("connections_refused_total reason=loop", 1);
    sidecar.expect("connect_errors_total reason=loop", 1);
    sidecar.expect("findings_total", 0);
    assert!(sidecar.wait_for("another proxy").contains("--exempt-uids"));

    // An app's own TLS would go round just the same.
    sh("curl -fsSk https://10.79.0.10:2379/version").fails();
    assert!(mesh.output().matches("hop ").count() < 5, "{}", mesh.output());
}

#[test]
fn with_its_uid_exempt_calls_work_and_no_plaintext_reaches_it() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let mesh = mesh_proxy();
    sh("etcd-sidecar init --exempt-uids 1337").ok();
    let sidecar = Sidecar::run_as(2379, "", "");
    assert!(sidecar.get("/readyz").contains(" 200 "));
    sh("etcdctl --endpoints $M0 put a b; etcdctl --endpoints $M0 endpoint status --cluster").ok();
    sidecar.expect("requests_total member=etcd-0 method=Put code=OK", 1);
    mesh.wait_for("hop 0");

    // The sidecar's table comes before the rules of both iptables backends, whenever those are added.
    let redirect = "-t nat -I OUTPUT -p tcp --dport 2379 -m owner ! --uid-owner 1337 -j REDIRECT --to-ports 15001";
    sh(&format!("iptables-nft {redirect}; iptables-legacy {redirect}; curl -fsS $M0/version")).ok();

    // If the mesh's rule does come first, the app's plaintext would leave under the exempt uid.
    sh("nft 'table ip early { chain output { type nat hook output priority -150; skuid 0 tcp dport 2379 redirect to :15001; }; }'").ok();
    for backend in BACKENDS {
        sh(&format!("etcd-sidecar init --backend {backend} --exempt-uids 1337")).ok();
        assert!(sh("curl -fsS $M0/version").fails().contains("connect"));
    }
}
