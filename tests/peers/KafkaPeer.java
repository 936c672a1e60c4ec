import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.*;

/**
 * The other end of the Kafka tests: one JSON request a line in, one JSON reply a line out. Bytes are
 * written as ISO 8859-1 text, so that any bytes fit.
 */
public class KafkaPeer {
  static final ObjectMapper JSON = new ObjectMapper();
  static String brokers;
  static Admin admin;

  public static void main(String[] arguments) throws Exception {
    brokers = arguments[0];
    admin = Admin.create(config());
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = input.readLine()) != null; ) {
      JsonNode request = JSON.readTree(line);
      String name = request.get("name").asText();
      Object reply =
          switch (request.get("do").asText()) {
            case "create" -> create(name, request);
            case "grow" -> admin.createPartitions(Map.of(name, NewPartitions.increaseTo(2))).all().get();
            case "produce" -> produce(name, request);
            case "read" -> read(name);
            case "group" -> group(name);
            default -> throw new IllegalArgumentException(line);
          };
      System.out.write(JSON.writeValueAsBytes(reply));
      System.out.println();
    }
    System.exit(0);
  }

  static Map<String, Object> config() {
    return new HashMap<>(Map.of("bootstrap.servers", brokers));
  }

  static byte[] bytes(JsonNode text) {
    return text.isTextual() ? text.asText().getBytes(StandardCharsets.ISO_8859_1) : null;
  }

  static String text(byte[] bytes) {
    return bytes == null ? null : new String(bytes, StandardCharsets.ISO_8859_1);
  }

  static Object create(String topic, JsonNode request) throws Exception {
    var settings = new HashMap<String, String>();
    request.path("config").properties().forEach(each -> settings.put(each.getKey(), each.getValue().asText()));
    var created = new NewTopic(topic, request.path("partitions").asInt(1), (short) 1).configs(settings);
    return admin.createTopics(List.of(created)).all().get();
  }

  /** With "transaction": "commit" or "abort", the records are one transaction. */
  static Object produce(String topic, JsonNode request) throws Exception {
    var config = config();
    String ending = request.path("transaction").asText("");
    if (!ending.isEmpty()) config.put("transactional.id", topic);
    try (var producer = new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer())) {
      if (!ending.isEmpty()) {
        producer.initTransactions();
        producer.beginTransaction();
      }
      var sent = new ArrayList<Future<RecordMetadata>>();
      for (JsonNode each : request.get("records")) {
        var record = new ProducerRecord<>(topic, bytes(each.path("key")), bytes(each.path("value")));
        each.path("headers").forEach(pair -> record.headers().add(pair.get(0).asText(), bytes(pair.get(1))));
        sent.add(producer.send(record));
      }
      for (var each : sent) each.get();
      if (ending.equals("commit")) producer.commitTransaction();
      if (ending.equals("abort")) producer.abortTransaction();
    }
    return null;
  }

  /** All that the topic holds now. */
  static Object read(String topic) {
    var records = new ArrayList<Object>();
    var config = config();
    config.put("fetch.max.wait.ms", 20);
    try (var consumer = new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
      var partitions = consumer.partitionsFor(topic).stream().map(p -> new TopicPartition(topic, p.partition())).toList();
      consumer.assign(partitions);
      consumer.seekToBeginning(partitions);
      var ends = consumer.endOffsets(partitions);
      while (partitions.stream().anyMatch(partition -> consumer.position(partition) < ends.get(partition))) {
        for (var record : consumer.poll(Duration.ofMillis(50))) {
          var headers = new ArrayList<Object>();
          record.headers().forEach(header -> headers.add(Arrays.asList(header.key(), text(header.value()))));
          var fields = new HashMap<String, Object>(Map.of("partition", record.partition(), "headers", headers));
          fields.put("key", text(record.key()));
          fields.put("value", text(record.value()));
          records.add(fields);
        }
      }
    }
    return records;
  }

  /** Each member's id with its number of partitions, and the committed offset of each partition. */
  static Object group(String group) throws Exception {
    var members = new TreeMap<String, Integer>();
    var offsets = new TreeMap<Integer, Long>();
    try {
      for (var member : admin.describeConsumerGroups(List.of(group)).all().get().get(group).members()) {
        members.put(member.consumerId(), member.assignment().topicPartitions().size());
      }
      var committed = admin.listConsumerGroupOffsets(group).partitionsToOffsetAndMetadata().get();
      committed.forEach((partition, offset) -> offsets.put(partition.partition(), offset.offset()));
    } catch (java.util.concurrent.ExecutionException error) {
      if (!(error.getCause() instanceof org.apache.kafka.common.errors.GroupIdNotFoundException)) throw error;
    }
    return Map.of("members", members, "offsets", offsets);
  }
}
