#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <memory>

#include "tools/dump/dump.h"

namespace fuseline {
namespace {

using TemporaryFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

TemporaryFile temporary_file_with(const std::string& contents) {
  TemporaryFile file(std::tmpfile(), std::fclose);
  if (file == nullptr ||
      std::fwrite(contents.data(), 1, contents.size(), file.get()) != contents.size() ||
      std::fseek(file.get(), 0, SEEK_SET) != 0) {
    exhausted("cannot write a temporary file: ", std::strerror(errno));
  }
  return file;
}

std::string contents_of(const TemporaryFile& file) {
  const int descriptor = fileno(file.get());
  std::string contents(lseek(descriptor, 0, SEEK_END), '\0');
  if (pread(descriptor, contents.data(), contents.size(), 0) != std::ssize(contents)) {
    internal_error("cannot read a temporary file: ", std::strerror(errno));
  }
  return contents;
}

}  // namespace

std::string to_picture(const Dump& dump, const std::string& format) {
  const TemporaryFile input = temporary_file_with(to_dot(dump));
  const TemporaryFile output = temporary_file_with("");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, fileno(input.get()), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(output.get()), STDOUT_FILENO);
  std::string program = "dot";
  std::string option = "-T" + format;
  const std::array<char*, 3> arguments = {program.data(), option.data(), nullptr};
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    unsupported("a picture needs Graphviz's program 'dot' (", std::strerror(error),
                "): install graphviz, or use --format dot");
  }
  int status = 0;
  if (waitpid(child, &status, 0) != child || status != 0) {
    internal_error("Graphviz could not lay out the graph");
  }
  return contents_of(output);
}

}  // namespace fuseline
