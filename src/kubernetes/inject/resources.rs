//! The added containers' requests and limits.

use serde_json::{Value, json};

use super::PodError;
use crate::net::BadValue;

#[derive(Default)]
pub struct Resources {
    pub cpu: Bounds,
    pub memory: Bounds,
}

#[derive(Default)]
pub struct Bounds {
    pub request: Option<Quantity>,
    pub limit: Option<Quantity>,
}

pub struct Quantity {
    text: String,
    amount: f64,
}

impl Resources {
    pub fn check(&self) -> Result<(), PodError> {
        let mut memory = self.memory.request.iter().chain(&self.memory.limit);
        if let Some(Quantity { text, .. }) = memory.find(|quantity| quantity.text.ends_with('m')) {
            return Err(PodError::Millibytes(text.clone()));
        }
        for (name, bounds, _) in self.each() {
            if let (Some(request), Some(limit)) = (&bounds.request, &bounds.limit)
                && request.amount > limit.amount
            {
                return Err(PodError::RequestAboveLimit {
                    resource: name,
                    request: request.text.clone(),
                    limit: limit.text.clone(),
                });
            }
        }
        Ok(())
    }

    /// There is no default limit: a throttled sidecar would slow every call, and memory follows the connections.
    /// Where the pod has resources of its own, its containers share them, and a default request might not fit.
    pub fn to_json(&self, pod_has_own: bool) -> Value {
        let mut resources = json!({});
        for (name, Bounds { request, limit }, default) in self.each() {
            let lower_limit = limit.as_ref().filter(|limit| limit.amount < default.amount);
            if let Some(request) = request.as_ref().or(lower_limit).or(Some(&default).filter(|_| !pod_has_own)) {
                resources["requests"][name] = json!(request.text);
            }
            if let Some(limit) = limit {
                resources["limits"][name] = json!(limit.text);
            }
        }
        resources
    }

    /// Each with its default request.
    fn each(&self) -> [(&'static str, &Bounds, Quantity); 2] {
        let default = |text| Quantity::parse(text).expect("the defaults are valid");
        [("cpu", &self.cpu, default("50m")), ("memory", &self.memory, default("32Mi"))]
    }
}

/// Whether a container with these resources keeps its pod in the Guaranteed class.
pub fn is_guaranteed(resources: &Value) -> bool {
    ["cpu", "memory"].iter().all(|name| {
        amount_of(&resources["limits"][name])
            .is_some_and(|limit| amount_of(&resources["requests"][name]).is_none_or(|request| request == limit))
    })
}

pub fn amount_of(quantity: &Value) -> Option<f64> {
    quantity.as_f64().or_else(|| Some(Quantity::parse(quantity.as_str()?).ok()?.amount))
}

impl Quantity {
    pub fn parse(text: &str) -> Result<Self, BadValue> {
        let (number, suffix) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let power = |suffixes: [&str; 7]| suffixes.iter().position(|known| *known == suffix).map(|power| power as i32);
        let decimal = power(["", "k", "M", "G", "T", "P", "E"]).map(|power| 1000_f64.powi(power));
        let binary = power(["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|power| 1024_f64.powi(power));
        let exponent = suffix.strip_prefix(['e', 'E']).and_then(|digits| digits.parse::<i8>().ok());
        let (number, scale) = (number.parse::<f64>(), decimal.or(binary).or(exponent.map(|n| 10_f64.powi(n.into()))));
        let amount = match (number, scale) {
            (Ok(number), Some(scale)) => number * scale,
            (Ok(number), None) if suffix == "m" => number / 1000.0,
            _ => return Err(BadValue::Expected("a quantity such as 100m, 0.5 or 64Mi")),
        };
        Ok(Self { text: text.to_owned(), amount })
    }
}
