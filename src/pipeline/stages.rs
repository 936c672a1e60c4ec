//! Compiles a list of stages, and names them.

use std::collections::HashMap;
use std::sync::Arc;

use super::StageSpec;
use super::compile::{Name, Session};
use crate::flow::{DeliveryOptions, StageKind};
use crate::message::Station;
use crate::stages::STAGES;
use crate::store::Role;
use crate::yaml::{Entry, Error, Node, Span, Value};

struct Compiled {
    spec: StageSpec,
    span: Span,
    /// The field of `ctx` that a request's answer goes to, which tells it from others of its kind.
    into: Option<String>,
}

impl Session<'_> {
    /// The `stages` of `owner`, which is a pipeline or a sink with the path `parent`.
    pub fn stages(&mut self, owner: &Node, parent: &str) -> Vec<StageSpec> {
        let items = owner
            .get("stages")
            .and_then(|list| self.note(list.span, list.items()))
            .unwrap_or_default();
        let mut stages: Vec<_> = items.iter().filter_map(|node| self.stage(node, parent)).collect();
        self.tell_apart(&mut stages);
        stages.into_iter().map(|stage| stage.spec).collect()
    }

    fn stage(&mut self, node: &Node, parent: &str) -> Option<Compiled> {
        let kinds: Vec<_> = STAGES.iter().map(|stage| stage.name).collect();
        let makes_requests =
            STAGES.iter().any(|stage| stage.makes_requests && node.get(stage.name).is_some());
        let beside = if makes_requests { DeliveryOptions::KEYS } else { &["retry"] };
        let (index, Entry { key, value: options }) =
            self.kind("stage", node, node.span, &kinds, &[beside, &["name"]].concat())?;
        let name = self.optional(node, "name").map_or(kinds[index].to_owned(), |Name(name)| name);
        let retry =
            (!makes_requests).then(|| self.optional(node, "retry")).flatten().unwrap_or_default();

        let is_delivery = |key: &str| makes_requests && DeliveryOptions::KEYS.contains(&key);
        let own = if makes_requests { &options.select(|key| !is_delivery(key)) } else { options };
        self.compiler.forget_plugins_used();
        let kind = self.note(key.span, (STAGES[index].compile)(own, &self.compiler))?;
        let mut delivery = None;
        if let StageKind::Request(sink) = &kind {
            let entries =
                [options, node].into_iter().flat_map(|node| node.entries().unwrap_or_default());
            let entries = entries.filter(|entry| is_delivery(&entry.key.text)).cloned().collect();
            let given = self
                .compiler
                .options::<DeliveryOptions>(&Node { span: key.span, value: Value::Map(entries) });
            let policy = self.note(
                key.span,
                given.and_then(|given| given.compile(sink.defaults(), &self.compiler)),
            )?;
            delivery = Some((Arc::new(policy), self.compiler.fingerprint(node)));
        }
        let into = delivery.as_ref().and_then(|_| self.compiler.options(options.get("into")?).ok());
        let spec = StageSpec {
            station: Station::new(Role::Stage, parent, &name),
            kind_name: kinds[index],
            kind,
            retry,
            delivery,
        };
        Some(Compiled { spec, span: key.span, into })
    }

    /// A stage that keeps state has its name to itself. Others with that name are numbered.
    fn tell_apart(&mut self, stages: &mut [Compiled]) {
        let paths: Vec<_> =
            stages.iter().map(|stage| Arc::clone(&stage.spec.station.path)).collect();
        for Compiled { spec: StageSpec { station, .. }, into, .. } in stages.iter_mut() {
            if let Some(into) = into
                .as_ref()
                .filter(|_| paths.iter().filter(|path| **path == station.path).count() > 1)
            {
                station.path = format!("{}#{into}", station.path).into();
            }
        }
        let mut uses = HashMap::new();
        for Compiled { spec, span, .. } in
            stages.iter().filter(|stage| stage.spec.kind.keeps_state())
        {
            if uses.insert(Arc::clone(&spec.station.path), 1).is_some() {
                let message =
                    format!("two stages that keep state are both named `{}`", spec.station.step());
                self.errors.push(Error::at(*span, message).help("give one a `name:`"));
            }
        }
        for Compiled { spec, .. } in
            stages.iter_mut().filter(|stage| !stage.spec.kind.keeps_state())
        {
            let count = uses
                .entry(Arc::clone(&spec.station.path))
                .and_modify(|count| *count += 1)
                .or_insert(1);
            if *count > 1 {
                spec.station.path = format!("{}#{count}", spec.station.path).into();
            }
        }
    }
}
