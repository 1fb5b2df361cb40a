//! The webhook's own metrics.

use prometheus::{Histogram, HistogramOpts, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};
use serde_json::Value;

const RESULTS: [&str; 4] = ["injected", "skipped", "refused", "invalid"];

pub struct WebhookMetrics {
    registry: Registry,
    reviews: IntCounterVec,
    pub duration: Histogram,
    pub certificate_expiry: IntGauge,
}

impl WebhookMetrics {
    pub fn new() -> prometheus::Result<Self> {
        let opts = |name, help| Opts::new(name, help).namespace("etcd_sidecar").subsystem("webhook");
        let metrics = Self {
            registry: Registry::new(),
            reviews: IntCounterVec::new(
                opts("reviews_total", "Admission requests, by what became of the pod."),
                &["result"],
            )?,
            duration: Histogram::with_opts(HistogramOpts::from(opts(
                "review_duration_seconds",
                "Time that admission requests took.",
            )))?,
            certificate_expiry: IntGauge::with_opts(opts(
                "certificate_expiry_timestamp_seconds",
                "When the serving certificate expires, in Unix time.",
            ))?,
        };
        metrics.registry.register(Box::new(metrics.reviews.clone()))?;
        metrics.registry.register(Box::new(metrics.duration.clone()))?;
        metrics.registry.register(Box::new(metrics.certificate_expiry.clone()))?;
        RESULTS.iter().for_each(|result| _ = metrics.reviews.with_label_values(&[result]));
        Ok(metrics)
    }

    /// `None` for a request that got no review in answer.
    pub fn count(&self, review: Option<&Value>) {
        let result = match review.map(|review| &review["response"]) {
            None => "invalid",
            Some(response) if response["allowed"] == false => "refused",
            Some(response) if response["patch"].is_null() => "skipped",
            Some(_) => "injected",
        };
        self.reviews.with_label_values(&[result]).inc();
    }

    pub fn render(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}
