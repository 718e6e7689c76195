<?xml version="1.0" encoding="UTF-8"?>
<!-- Names the stock Hadoop that the cluster tests run. The one artifact depends on every daemon and client. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>wharf.tests</groupId>
  <artifactId>stock-hadoop</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.apache.hadoop</groupId>
      <artifactId>hadoop-minicluster</artifactId>
      <version>${hadoop.version}</version>
    </dependency>
  </dependencies>
  <profiles>
    <!-- Left to itself, Maven picks a jackson-core for this version that is too old for its NameNode. -->
    <profile>
      <id>hadoop-3.4.1</id>
      <activation>
        <property>
          <name>hadoop.version</name>
          <value>3.4.1</value>
        </property>
      </activation>
      <dependencies>
        <dependency>
          <groupId>com.fasterxml.jackson.core</groupId>
          <artifactId>jackson-core</artifactId>
          <version>2.12.7</version>
        </dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
