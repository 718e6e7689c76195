import com.fasterxml.jackson.databind.JsonNode;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.DataOutputBuffer;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.token.Token;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.api.records.ContainerRetryContext;
import org.apache.hadoop.yarn.api.records.ContainerRetryPolicy;
import org.apache.hadoop.yarn.api.records.LocalResource;
import org.apache.hadoop.yarn.api.records.LocalResourceType;
import org.apache.hadoop.yarn.api.records.LocalResourceVisibility;
import org.apache.hadoop.yarn.api.records.URL;

/**
 * Makes launch contexts from JSON. Every key is optional.
 *
 * <pre>
 * commands: [TEXT]   env: {NAME: TEXT}
 * resources: {LINK: {url, type: "FILE", visibility: "APPLICATION", pattern, timestamp: the source's}}
 * services: {NAME: SECRET}   each gets a job token with that password
 * secret: TEXT               goes in the container's credentials
 * retry: {policy: "RETRY_ON_ALL_ERRORS", codes: [N], times, interval_ms}
 * </pre>
 */
final class Launches {
  private Launches() {}

  static ContainerLaunchContext context(JsonNode call, Configuration conf, String job) throws IOException {
    List<String> commands = new ArrayList<>();
    call.path("commands").forEach(command -> commands.add(command.asText()));
    Map<String, String> env = new HashMap<>();
    for (String name : names(call.path("env"))) {
      env.put(name, call.get("env").get(name).asText());
    }
    Map<String, ByteBuffer> services = new HashMap<>();
    for (String name : names(call.path("services"))) {
      services.put(name, jobToken(job, call.get("services").get(name).asText()));
    }
    ByteBuffer credentials = call.has("secret") ? credentials(call.get("secret").asText()) : null;
    ContainerRetryContext retry = call.has("retry") ? retry(call.get("retry")) : null;
    return ContainerLaunchContext.newInstance(resources(call, conf), env, commands, services, credentials, null, retry);
  }

  static Map<String, LocalResource> resources(JsonNode call, Configuration conf) throws IOException {
    Map<String, LocalResource> resources = new HashMap<>();
    for (String link : names(call.path("resources"))) {
      JsonNode resource = call.get("resources").get(link);
      Path path = new Path(resource.get("url").asText());
      FileStatus source = resource.has("timestamp")
          ? new FileStatus(0, false, 0, 0, resource.get("timestamp").asLong(), path)
          : path.getFileSystem(conf).getFileStatus(path);
      resources.put(link, LocalResource.newInstance(
          URL.fromPath(path),
          LocalResourceType.valueOf(resource.path("type").asText("FILE")),
          LocalResourceVisibility.valueOf(resource.path("visibility").asText("APPLICATION")),
          source.getLen(),
          source.getModificationTime(),
          resource.path("pattern").textValue()));
    }
    return resources;
  }

  private static ContainerRetryContext retry(JsonNode retry) {
    Set<Integer> codes = new HashSet<>();
    retry.path("codes").forEach(code -> codes.add(code.asInt()));
    ContainerRetryPolicy policy = ContainerRetryPolicy.valueOf(retry.path("policy").asText("RETRY_ON_ALL_ERRORS"));
    return ContainerRetryContext.newInstance(
        policy, codes, retry.path("times").asInt(), retry.path("interval_ms").asInt());
  }

  private static ByteBuffer jobToken(String job, String secret) throws IOException {
    DataOutputBuffer identifier = new DataOutputBuffer();
    new Text(job).write(identifier);
    DataOutputBuffer token = new DataOutputBuffer();
    new Token<>(bytes(identifier), utf8(secret), new Text("mapreduce.job"), new Text(job)).write(token);
    return ByteBuffer.wrap(bytes(token));
  }

  private static ByteBuffer credentials(String secret) throws IOException {
    Credentials credentials = new Credentials();
    credentials.addSecretKey(new Text("test"), utf8(secret));
    DataOutputBuffer stream = new DataOutputBuffer();
    credentials.writeTokenStorageToStream(stream);
    return ByteBuffer.wrap(bytes(stream));
  }

  private static List<String> names(JsonNode object) {
    List<String> names = new ArrayList<>();
    object.fieldNames().forEachRemaining(names::add);
    return names;
  }

  private static byte[] bytes(DataOutputBuffer buffer) {
    return Arrays.copyOf(buffer.getData(), buffer.getLength());
  }

  private static byte[] utf8(String text) {
    return text.getBytes(StandardCharsets.UTF_8);
  }
}
