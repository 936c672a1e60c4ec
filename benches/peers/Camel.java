import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import com.sun.management.OperatingSystemMXBean;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.stream.Collectors;
import org.apache.camel.Exchange;
import org.apache.camel.builder.RouteBuilder;
import org.apache.camel.dataformat.csv.CsvDataFormat;
import org.apache.camel.main.Main;

/** Camel's side of the benchmarks: PATH [FROM TO]. Transforms are compiled Java, and work in batches where Camel can. */
public class Camel extends RouteBuilder {
  static final ObjectMapper JSON = new ObjectMapper();
  static final int BATCH = 4096;
  static String[] args;

  public static void main(String[] arguments) throws Exception {
    args = arguments;
    Main main = new Main();
    main.configure().withStreamCachingEnabled(false).addRoutesBuilder(new Camel());
    if (args.length > 1) {
      main.run();
      return;
    }
    main.start();
    // The first pass warms the JVM up; cost.txt has the seconds of the second.
    var system = (OperatingSystemMXBean) ManagementFactory.getOperatingSystemMXBean();
    for (int pass = 0; pass < 2; pass++) {
      Files.deleteIfExists(Path.of("out.jsonl"));
      long wall = System.nanoTime(), cpu = system.getProcessCpuTime();
      main.getCamelTemplate().sendBody("direct:file", Files.newInputStream(Path.of("in")));
      Files.writeString(Path.of("cost.txt"), (System.nanoTime() - wall) / 1e9 + " " + (system.getProcessCpuTime() - cpu) / 1e9);
    }
    System.exit(0);
  }

  @Override
  public void configure() {
    String brokers = "?brokers=" + System.getenv("KAFKA_BROKERS");
    // An offset is committed after the route has finished with its batch, and a send waits for all replicas.
    String consumer = brokers + "&groupId=camel&autoOffsetReset=earliest&batching=true&maxPollRecords=2000&pollTimeoutMs=50";
    String producer = brokers + "&requestRequiredAcks=all&enableIdempotence=true&producerBatchSize=524288&recordMetadata=false&lingerMs=1";
    String out = "file:.?fileName=out.jsonl&fileExist=Append&forceWrites=true";
    String client = "?clientConnectionManager=#pool&copyHeaders=false&skipRequestHeaders=true&skipResponseHeaders=true&bridgeEndpoint=true&httpMethod=POST";
    var pool = new org.apache.hc.client5.http.impl.io.PoolingHttpClientConnectionManager();
    pool.setMaxTotal(64);
    pool.setDefaultMaxPerRoute(64);
    bindToRegistry("pool", pool);

    switch (args[0]) {
      case "csv" -> from("direct:file").unmarshal(new CsvDataFormat().setUseMaps(true).setLazyLoad(true))
          .split(simple("${collate(" + BATCH + ")}")).streaming().process(this::writeRows).to(out);
      case "kafka-kafka" -> from("kafka:" + args[1] + consumer).process(this::editRecords).to("kafka:" + args[2] + producer);
      case "http-kafka" -> from("netty-http:http://" + args[1]).convertBodyTo(String.class).removeHeaders("*")
          .to("kafka:" + args[2] + producer).setBody(constant(""));
      case "http-http" -> from("netty-http:http://" + args[1]).convertBodyTo(byte[].class).removeHeaders("*").to(args[2] + client);
      default -> from("direct:file").split().tokenize("\n", BATCH, false).streaming().process(this::editLines).to(out);
    }
  }

  /** Null if the filter drops it. */
  static String edit(String line) {
    if (args[0].equals("pass")) return line;
    try {
      var order = (ObjectNode) JSON.readTree(line);
      int amount = order.get("amount").asInt();
      if (order.get("status").asText().equals("draft") || amount <= 100) return null;
      return args[0].equals("filter") ? line : JSON.writeValueAsString(order.put("tier", amount > 500 ? "high" : "low"));
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  void editLines(Exchange group) {
    var lines = group.getIn().getBody(String.class).lines().map(Camel::edit).filter(Objects::nonNull);
    group.getIn().setBody(lines.map(line -> line + "\n").collect(Collectors.joining()));
  }

  void writeRows(Exchange group) throws IOException {
    var lines = new StringBuilder();
    for (Object row : group.getIn().getBody(List.class)) lines.append(JSON.writeValueAsString((Map<?, ?>) row)).append('\n');
    group.getIn().setBody(lines.toString());
  }

  void editRecords(Exchange batch) {
    List<?> records = batch.getIn().getBody(List.class);
    var values = records.stream().map(record -> edit(((Exchange) record).getIn().getBody(String.class)));
    batch.getIn().setBody(values.filter(Objects::nonNull).toList());
  }
}
