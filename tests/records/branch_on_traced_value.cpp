// Must not compile: the test looks for the message that points to select.
#include "fuseline/traced.h"

int sign(fuseline::records::Traced<int> x) {
  if (x < 0) return -1;
  return 1;
}
