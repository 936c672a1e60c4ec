//! Sends traces to an OpenTelemetry collector. The SDK reads its other settings from `OTEL_` variables.

use std::time::Duration;

use opentelemetry_otlp::WithExportConfig;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;

use super::Failure;
use crate::connectors::http::parse_url;
use crate::flow::trace;
use crate::secret::Secret;

/// A stop has this long left once the pipelines have ended.
const LAST_EXPORT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// Send traces to this collector, by OTLP over HTTP: http://localhost:4318
    #[arg(long, value_name = "URL", env = "HUMPYARD_OTLP", hide_env_values = true)]
    #[arg(value_parser = |text: &str| Secret::try_from(text.to_owned()))]
    otlp: Option<Secret>,
}

/// Sends what is left when it is dropped.
pub struct Traces(SdkTracerProvider);

impl Options {
    pub fn start(&self) -> Result<Option<Traces>, Failure> {
        let Some(url) = &self.otlp else { return Ok(None) };
        let mut url = parse_url(url.expose())
            .map_err(|problem| Failure::Usage(format!("`--otlp`: {problem}")))?;
        if !url.path().ends_with("/v1/traces") {
            url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/')));
        }
        let exporter =
            opentelemetry_otlp::SpanExporter::builder().with_http().with_endpoint(url).build()?;
        let service = std::env::var("OTEL_SERVICE_NAME").unwrap_or("humpyard".into());
        let resource = Resource::builder().with_service_name(service).build();
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter)
            .with_resource(resource)
            .build();
        trace::start(&provider);
        Ok(Some(Traces(provider)))
    }
}

impl Drop for Traces {
    fn drop(&mut self) {
        if let Err(error) = self.0.shutdown_with_timeout(LAST_EXPORT) {
            tracing::warn!(%error, "the last traces were not sent");
        }
    }
}
