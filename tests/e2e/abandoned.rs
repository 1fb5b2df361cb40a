//! Requests that an app gave up on before its member was reached. With its own TLS they would never have left the pod.

use std::io::Write;
use std::net::Shutdown;
use std::time::Duration;

use crate::lab::grpc::Client;
use crate::lab::http1::base64;
use crate::lab::{Lab, connect, sh};

const MEMBER: &str = "10.79.0.10:2379";

fn drop_syns(lab: &Lab) {
    lab.outside(|| sh("iptables -A INPUT -i hosts -p tcp --syn -j DROP").ok());
}

fn post(path: &str, body: &str) -> String {
    let kind = "Content-Type: application/x-www-form-urlencoded";
    format!("POST {path} HTTP/1.0\r\n{kind}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

#[tokio::test]
async fn a_grpc_call_that_was_cancelled_before_its_member_was_reached_is_never_sent() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = lab.sidecar("--connect-timeout=20s");
    drop_syns(&lab);
    // This client does not wait for the server's SETTINGS, and keeps its connection after a timeout.
    let client = Client::connect(MEMBER).await.unwrap();
    client.with_timeout(Duration::from_millis(200)).put("late", b"old").await.unwrap_err();
    tokio::time::sleep(Duration::from_millis(100)).await;
    cluster.restore_network();

    let error = client.get("late").await.unwrap_err().to_string();
    assert!(error.contains("etcd-sidecar: app_left"), "{error}");
    sidecar.expect("connections_refused_total reason=app_left", 1);
    assert_eq!(cluster.admin(0, "get late").ok(), "");
}

#[test]
#[ignore = "needs etcd's v2 store: `make test` runs it where there is one"]
fn a_closed_apps_request_is_dropped_and_a_half_closed_ones_is_answered() {
    for flags in ["", "--mode=l4", "--translate=json"] {
        let lab = Lab::new();
        let cluster = lab.cluster(1);
        let sidecar = lab.sidecar(&format!("--connect-timeout=20s {flags}"));
        drop_syns(&lab);
        let send = |request: String| {
            let mut app = connect(MEMBER);
            // The large request fills the sidecar's buffer, so its FIN stays behind in the app's socket.
            socket2::SockRef::from(&app).set_send_buffer_size(1 << 20).unwrap();
            app.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
            _ = app.write_all(request.as_bytes());
            app
        };
        drop(send(post("/v2/keys/late", "value=small")));
        drop(send(post("/v2/keys/late", &format!("value={}", "x".repeat(700_000)))));
        drop(send(post("/v3/kv/put", &format!(r#"{{"key":"{}"}}"#, base64("late")))));
        let waiting = send(post("/v2/keys/waiting", "value=v"));
        let half_closed = send("GET /version HTTP/1.0\r\n\r\n".to_owned());
        half_closed.shutdown(Shutdown::Write).unwrap();
        cluster.restore_network();

        assert!(std::io::read_to_string(waiting).unwrap().contains("201 Created"), "{flags}");
        assert!(std::io::read_to_string(half_closed).expect(flags).contains("etcdserver"), "{flags}");
        sidecar.expect("connections_refused_total reason=app_left", 3);
        assert_eq!(cluster.admin(0, "get late").ok(), "");
        assert!(sh("curl -sS $M0/v2/keys/late").ok().contains("Key not found"));
    }
}
