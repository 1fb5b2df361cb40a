//! `doctor`, `tap` and `top` with a pod's name. tests/kubernetes has them with a real kubectl.

use crate::lab::{Lab, sh, write};

#[test]
fn a_pods_name_moves_the_command_there_with_its_flags_as_they_were_typed() {
    let _lab = Lab::new();
    sh("PATH=$PWD/bin etcd-sidecar top web").fails_with_one_line(&["needs kubectl"]);
    write("bin/kubectl", "#!/bin/sh\nprintf '[%s]' \"$@\"; exit 3");
    let output = sh(
        "chmod +x bin/kubectl; etcd-sidecar tap --errors -n apps deploy/web --prefix '/a b;$(c)' --context=x --method Put,Txn",
    );
    let expected = "[--context=x][--namespace=apps][exec][deploy/web][--container][etcd-sidecar][--][etcd-sidecar][tap]\
        [--method=Put][--method=Txn][--prefix=/a b;$(c)][--errors]";
    assert_eq!((output.status.code(), &*output.stdout), (Some(3), expected));
    // The lab's variables name the identity's files on this machine.
    assert!(sh("etcd-sidecar doctor web").stdout.ends_with("[etcd-sidecar][doctor]"));
    sh("etcd-sidecar doctor -- --privileged").fails_with_one_line(&["POD"]);
}
