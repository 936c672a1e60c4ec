//! Tests of the binary. Those that need a server are ignored unless asked for, as `tests/run` does.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "helpers of tests")]

mod admin;
mod authoring;
mod business;
mod chaos;
mod check;
mod files;
mod http;
mod jobs;
mod kafka;
mod library;
mod limits;
mod lookup;
mod nodes;
mod pubsub;
mod pulsar;
mod rabbitmq;
mod reload;
mod shipped;
mod store;
mod support;
mod transfer;
mod watching;
