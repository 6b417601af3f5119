from selfcast.reporting.diagnosis import diagnose as diagnose
