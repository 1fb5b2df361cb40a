# The folders of CNI plugins and of network configurations, by `cni.platform`.
default: {binDir: /opt/cni/bin, confDir: /etc/cni/net.d}
gke: {binDir: /home/kubernetes/bin, confDir: /etc/cni/net.d}
k3s: {binDir: /var/lib/rancher/k3s/data/cni, confDir: /var/lib/rancher/k3s/agent/etc/cni/net.d}
openshift: {binDir: /var/lib/cni/bin, confDir: /etc/kubernetes/cni/net.d}
