//! `pipelines/order-timeout` and `pipelines/bulk-sms`, as they are.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::jobs::{TOKEN, done, failed_lines, progress, upload};
use crate::support::{Humpyard, Project, Reply, Service, client, json_lines, until};

async fn post(process: &Humpyard, source: &str, body: Value) {
    assert_eq!(client().post(process.url(source)).json(&body).send().await.unwrap().status(), 200);
}

fn shop(service: &Service) -> Project {
    Project::shipped("order-timeout")
        .env("ORDERS_LISTEN", "127.0.0.1:0")
        .env("SHOP_URL", service.url())
}

#[tokio::test]
async fn an_order_is_shipped_or_cancelled_and_a_late_payment_is_kept_for_a_refund() {
    let service = Service::ok();
    let project = shop(&service);
    let mut process = project.start().await;
    let pay = async |process: &Humpyard, order: &str| {
        post(process, "payments/received", json!({ "order_id": order, "payment_id": order })).await;
    };
    pay(&process, "early").await;
    process.shows("payments/order", "held", 1).await;
    for order in ["early", "twice", "unpaid", "unpaid"] {
        post(&process, "orders/placed", json!({ "order_id": order })).await;
    }
    process.shows("orders/ship", "passed", 1).await;
    process.shows("orders/placed", "held", 0).await;
    process.shows("orders/payment", "held", 2).await;
    process.kill().await;

    let project = project.env("PAYMENT_KEEP", "1s");
    let process = project.start().await;
    pay(&process, "twice").await;
    pay(&process, "twice").await;
    process.shows("orders/payment", "held", 1).await;
    let held = json_lines(&process.ask("held list --json --key unpaid").await).remove(0);
    let [since, due] = ["since", "due"]
        .map(|field| held[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert_eq!(due.duration_since(since), jiff::SignedDuration::from_mins(30));
    // The half hour itself is tested on a paused clock. Here, its end is brought forward.
    process.ask("held release --key unpaid").await;
    service.has_received(3).await;
    pay(&process, "unpaid").await;
    let refund = process.dead_letters(1).await.remove(0);
    assert_eq!([&refund["reason"], &refund["body"]["order_id"]], ["unclaimed", "unpaid"]);
    let requests = service.received();
    assert_eq!(
        requests.iter().map(|request| &request.uri).collect::<Vec<_>>(),
        ["/orders/early/ship", "/orders/twice/ship", "/orders/unpaid/cancel"]
    );
    assert_eq!(requests[0].body["payment"]["payment_id"], "early");
}

#[tokio::test]
async fn bookings_leave_at_their_own_times_and_a_change_replaces() {
    let service = Service::ok();
    let project = shop(&service).env("BOOKING_HOLD", "8s");
    let process = project.start().await;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    for (booking, seconds) in
        [("capped", 3600), ("made-first", 6), ("changed", 7), ("made-later", 5), ("changed", 4)]
    {
        let release_at = (now + Duration::from_secs(seconds)).as_millis() as u64;
        post(&process, "bookings/made", json!({ "booking_id": booking, "release_at": release_at }))
            .await;
    }
    let released: Vec<_> = service
        .has_received(4)
        .await
        .iter()
        .map(|request| request.body["booking_id"].clone())
        .collect();
    assert_eq!(released, ["changed", "made-later", "made-first", "capped"]);
}

#[tokio::test]
async fn segments_follow_the_gsm_and_ucs2_rules() {
    let a = |count: usize| "a".repeat(count);
    let cases = [
        (a(160), 1),
        (a(161), 2),
        (a(306), 2),
        (a(307), 3),
        ("@£$¥èéùìòÇ\nØø\rÅåΔ_ΦΓΛΩΠΨΣΘΞÆæßÉ !\"#¤%&'()*+,-./09:;<=>?¡AZÄÖÑÜ§¿azäöñüà".repeat(2), 1),
        (format!("\u{c}^{{}}\\[~]|€{}", a(140)), 1),
        (format!("\u{c}^{{}}\\[~]|€{}", a(141)), 2),
        // An escape and its character stay in one segment.
        (format!("{}€{}", a(152), a(152)), 3),
        ("汉".repeat(70), 1),
        (format!("ç{}", a(70)), 2),
        (format!("`{}", a(133)), 2),
        ("汉".repeat(135), 3),
        ("😀".repeat(35), 1),
        // So do the halves of a surrogate pair.
        ("😀".repeat(67), 3),
    ];
    let project = Project::of(
        "sources: { in: { file: { path: in } } }\nstages: [script: 'body = sms::segments(body)']\nsinks: { out: { stdout: {} } }",
    );
    project.write("plugins/sms.rhai", include_str!("../../plugins/sms.rhai"));
    project.write(
        "in",
        cases.iter().map(|(text, _)| format!("{}\n", json!(text))).collect::<String>(),
    );
    assert_eq!(json_lines(&project.run(0).await.stdout), cases.map(|(_, segments)| segments));
}

/// The member register and both gateways. A number's last digits say what happens to it.
struct Outside {
    service: Service,
    /// Where receipts go. It changes at each restart.
    receipts_url: Arc<Mutex<String>>,
}

impl Outside {
    fn new() -> Self {
        let receipts_url = Arc::<Mutex<String>>::default();
        let (url, http) = (Arc::clone(&receipts_url), client());
        let send_receipts = move |channel: &'static str, receipts: Vec<Value>| {
            let (url, http) = (Arc::clone(&url), http.clone());
            tokio::spawn(async move {
                for receipt in receipts {
                    let send = || {
                        http.post(format!("{}{channel}", url.lock()))
                            .bearer_auth("receipts")
                            .json(&receipt)
                            .send()
                    };
                    while !send().await.is_ok_and(|reply| reply.status() == 200) {
                        tokio::time::sleep(Duration::from_millis(200)).await;
                    }
                }
            });
        };
        let service = Service::answering(move |request| match request.uri.as_str() {
            "/sms" => {
                let (id, number) =
                    (&request.body["reference"], request.body["msisdn"].as_str().unwrap());
                let statuses: &[&str] = match &number[number.len() - 3..] {
                    "991" => return Reply::from(400),
                    "992" => &["ENROUTE", "UNDELIV"],
                    "993" => &["ACCEPTD"],
                    ending if ending.ends_with('0') => &["DELIVRD", "ENROUTE", "DELIVRD"],
                    _ => &["DELIVRD"],
                };
                send_receipts(
                    "sms",
                    statuses
                        .iter()
                        .map(|status| json!({ "message_id": id, "status": status }))
                        .collect(),
                );
                json!({ "message_id": id }).into()
            }
            "/mail" => {
                let id = request.headers["idempotency-key"].to_str().unwrap();
                send_receipts("email", vec![json!({ "id": id, "event": "delivered" })]);
                json!({ "id": id }).into()
            }
            member if member.ends_with("994") => 404.into(),
            _ => json!({}).into(),
        });
        Self { service, receipts_url }
    }

    fn project(&self) -> Project {
        let settings = [
            ("SMS_LISTEN", "127.0.0.1:0"),
            ("SMS_TOKEN", TOKEN),
            ("RECEIPTS_TOKEN", "receipts"),
            ("SMS_RATE", "1000/s"),
            ("SEND_FROM_HOUR", "0"),
            ("SEND_UNTIL_HOUR", "24"),
        ];
        let urls =
            [("MEMBERS_URL", "members"), ("SMS_GATEWAY_URL", "sms"), ("EMAIL_GATEWAY_URL", "mail")];
        // A day that ended during a test would refill the quota, so this picks a zone where it is noon.
        let offset = (SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() / 3600 % 24) as i64 - 12;
        let project =
            Project::shipped("bulk-sms").env("SEND_TIMEZONE", format!("Etc/GMT{offset:+}"));
        let project =
            settings.into_iter().fold(project, |project, (name, value)| project.env(name, value));
        urls.into_iter().fold(project, |project, (name, path)| {
            project.env(name, format!("{}/{path}", self.service.url()))
        })
    }

    async fn start(&self, project: &Project) -> (Humpyard, String) {
        let process = project.start().await;
        *self.receipts_url.lock() = process.url("receipts/sms").trim_end_matches("sms").to_owned();
        let url = process.url("send/upload");
        (process, url)
    }

    fn texts_sent(&self) -> Vec<Value> {
        self.service
            .received()
            .into_iter()
            .filter(|request| request.uri == "/sms")
            .map(|request| request.body)
            .collect()
    }
}

#[tokio::test]
async fn a_row_counts_as_delivered_only_on_a_good_receipt_and_the_upload_does_not_wait() {
    let outside = Outside::new();
    let project = outside.project();
    let (process, url) = outside.start(&project).await;
    let mut workbook = rust_xlsxwriter::Workbook::new();
    let sheet = workbook
        .add_worksheet()
        .write(0, 0, "Spring campaign")
        .unwrap()
        .write_row(2, 0, ["Recipient", "DEPARTMENT"])
        .unwrap();
    for (row, number) in (3..).zip([100, 991, 992, 993, 994]) {
        sheet
            .write(row, 0, 13_800_138_000_f64 + f64::from(number))
            .unwrap()
            .write(row, 1, "Sales ")
            .unwrap();
    }
    for (row, cells) in
        (9..).zip([["Ann@example.org", "sales"], ["1.38E+10", "sales"], ["13800138101", "nobody"]])
    {
        sheet.write_row(row, 0, cells).unwrap();
    }

    // The gateways answer nothing yet, so any receipts come before their replies.
    outside.service.stall();
    outside.service.allow(7);
    let job = upload(&url, &workbook.save_to_buffer().unwrap(), &[("text", "Hello")]).await;
    process.shows("receipts/sms", "passed", 6).await;
    assert_eq!(progress(&url, &job).await["delivered"], 0);
    outside.service.unstall();
    until("only the row without a receipt is left", async || {
        progress(&url, &job).await["pending"] == 1
    })
    .await;
    until("its time is up", async || {
        process.ask("held release --reason wait").await == "released 1\n"
    })
    .await;

    assert_eq!(done(&url, &job).await["delivered"], 2);
    let expected = [
        "5 rejected",
        "6 undelivered",
        "7 no receipt",
        "8 not a member",
        "11 bad recipient",
        "12 unknown department",
    ];
    assert_eq!(failed_lines(&url, &job).await, expected);

    // The filters can be changed, removed and added as it runs.
    process.reload(|| project.edit("plugins/hours.rhai", "local < vars.from", "local < 24")).await;
    let sheet = b"recipient,department\n13800138994,sales\n";
    process.reload(|| project.edit("pipelines/bulk-sms/send.yaml", ":-stop", ":-send")).await;
    assert_eq!(
        done(&url, &upload(&url, sheet, &[("text", "Hi")]).await).await["reasons"],
        json!({ "outside allowed hours": 1 })
    );
    process.reload(|| project.write("plugins/nothing.rhai", "true")).await;
    process
        .reload(|| project.edit("pipelines/bulk-sms/send.yaml", "hours.rhai", "nothing.rhai"))
        .await;
    assert_eq!(done(&url, &upload(&url, sheet, &[("text", "Hi")]).await).await["delivered"], 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn long_texts_are_billed_by_segment_and_only_once_through_kills() {
    const RECIPIENTS: u64 = 2913;
    let outside = Outside::new();
    let project = outside.project();
    // One more segment than the job needs, which shows afterwards exactly what it was charged.
    project.write(
        "pipelines/bulk-sms/departments.csv",
        format!("department,segments_a_day\nsales,{}\n", 8739 + 1),
    );
    let sheet = |numbers: std::ops::Range<u64>| {
        numbers.fold("recipient,department\n".to_owned(), |sheet, n| {
            format!("{sheet}139{n:05}00{},sales\n", n % 10)
        })
    };
    let (mut process, mut url) = outside.start(&project).await;
    let job = upload(&url, sheet(0..RECIPIENTS).as_bytes(), &[("text", &"long ".repeat(80))]).await;
    for reached in [1, 600, 1500] {
        until("the job is under way", async || {
            progress(&url, &job).await["delivered"].as_u64() >= Some(reached)
        })
        .await;
        process.kill().await;
        (process, url) = outside.start(&project).await;
    }
    let finished = done(&url, &job).await;
    assert_eq!([&finished["total"], &finished["delivered"]], [RECIPIENTS; 2], "{finished}");
    let references: HashSet<_> =
        outside.texts_sent().iter().map(|text| text["reference"].to_string()).collect();
    assert_eq!(references.len() as u64, RECIPIENTS, "a repeat has the same reference");

    let after =
        done(&url, &upload(&url, sheet(5000..5002).as_bytes(), &[("text", "short")]).await).await;
    assert_eq!((&after["delivered"], &after["reasons"]), (&json!(1), &json!({ "quota": 1 })));
}
