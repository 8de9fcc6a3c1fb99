/* Stands in for NVIDIA's driver library: driver 12.8, and as many GPUs as FAKE_GPUS says. */
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100 };
static int gpus = 0;

int cuDriverGetVersion(int* version) {
  *version = 12080;
  return SUCCESS;
}

int cuInit(unsigned flags) {
  gpus = atoi(getenv("FAKE_GPUS"));
  return gpus ? SUCCESS : NO_DEVICE;
}

int cuDeviceGetCount(int* count) {
  *count = gpus;
  return gpus ? SUCCESS : NOT_INITIALIZED;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return SUCCESS;
}

int cuDeviceGetName(char* name, int length, int device) {
  snprintf(name, length, "Fake %d", device);
  return SUCCESS;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const int majors[] = {8, 12}, minors[] = {9, 0};
  if (attribute != 75 && attribute != 76) return INVALID_VALUE;
  *value = attribute == 75 ? majors[device] : minors[device];
  return SUCCESS;
}
