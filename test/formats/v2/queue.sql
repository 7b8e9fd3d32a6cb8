BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0002');
CREATE TABLE containers (
	sequence INTEGER NOT NULL, 
	uuid TEXT NOT NULL, 
	owner TEXT NOT NULL, 
	submission TEXT NOT NULL, 
	name TEXT NOT NULL, 
	state TEXT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	finished_at DOUBLE, 
	progress TEXT NOT NULL, 
	spec TEXT NOT NULL, 
	PRIMARY KEY (sequence)
);
INSERT INTO "containers" VALUES(1,'local-dz642-5rcwooxaw5r575p','lab','local-subms-kil127mz8ci8jcv','labs','Complete',1.79822997775602889058e+09,1.79822997828155612949e+09,'{"attempts":[{"id":"27e7eb0e63a832cb4ac33518","cloud":"default","instance":"lo-f54cca5f1b7d","instance_type":"small","price":0.01,"locked_at":1798229978.0685842,"started_at":1798229978.076798,"finished_at":1798229978.2815561,"result":{"outcome":"exited","exit_code":0,"message":"","node_fault":false,"runtime_s":0.20475812899985613,"stdout_bytes":0,"stderr_bytes":0,"collected":[],"peak_ram_bytes":13758464,"cpu_s":0.001339,"image_digest":null,"steps":[],"inactive":false},"reason":"it had waited for this instance to boot","ram_bytes":1073741824,"share":0.125,"cores":[],"resizing":null,"earlier":[]}],"rerun_of":null,"cancel_reason":null,"outcome":"exited","exit_code":0,"message":"","planned_on":""}','{"steps":[{"command":["sleep","0.2"],"env":{},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"labs","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":null,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null}');
INSERT INTO "containers" VALUES(2,'local-dz642-dhus42mywrm57fh','admin','local-subms-mtauh4ivfpibmvq','finished','Complete',1.79822997841171097754e+09,1.79822997865129041673e+09,'{"attempts":[{"id":"cbdb7311dec298eca94be187","cloud":"default","instance":"lo-38a2accdc1c1","instance_type":"small","price":0.01,"locked_at":1798229978.6419446,"started_at":1798229978.6483755,"finished_at":1798229978.6512904,"result":{"outcome":"exited","exit_code":0,"message":"","node_fault":false,"runtime_s":0.0029148390003683744,"stdout_bytes":7,"stderr_bytes":0,"collected":[],"peak_ram_bytes":13889536,"cpu_s":0.001231,"image_digest":null,"steps":[],"inactive":false},"reason":"it had waited for this instance to boot","ram_bytes":1073741824,"share":0.125,"cores":[],"resizing":null,"earlier":[]}],"rerun_of":null,"cancel_reason":null,"outcome":"exited","exit_code":0,"message":"","planned_on":""}','{"steps":[{"command":["echo","stored"],"env":{},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"finished","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":null,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null}');
INSERT INTO "containers" VALUES(3,'local-dz642-g2a7afi5mjodiax','admin','local-subms-tub3zn4jgtzs4ni','alive','Running',1.79822997867942786214e+09,NULL,'{"attempts":[{"id":"8eb421ba73a9497e50aee38c","cloud":"default","instance":"lo-38a2accdc1c1","instance_type":"small","price":0.005,"locked_at":1798229978.6831362,"started_at":1798229978.7020814,"finished_at":null,"result":null,"reason":"it had room, and no other could be bought: MaxInstances (1) is reached","ram_bytes":1073741824,"share":0.0625,"cores":[[0,50]],"resizing":null,"earlier":[[1798229978.6831362,1798229978.8565156,0.125,0.01]]}],"rerun_of":null,"cancel_reason":null,"outcome":null,"exit_code":null,"message":"","planned_on":""}','{"steps":[{"command":["sh","-c","echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 3"],"env":{},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[50,1073741824,0,0],"name":"alive","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":1,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":true,"requires":[],"environment":null}');
INSERT INTO "containers" VALUES(4,'local-dz642-m47zvbyp9bnovf5','admin','local-subms-tub3zn4jgtzs4ni','uncollected','Running',1.79822997867942786214e+09,NULL,'{"attempts":[{"id":"f3ab91d587b17b45ae04774b","cloud":"default","instance":"lo-38a2accdc1c1","instance_type":"small","price":0.01,"locked_at":1798229978.683497,"started_at":1798229978.702151,"finished_at":null,"result":null,"reason":"it had room, and no other could be bought: MaxInstances (1) is reached","ram_bytes":1073741824,"share":0.125,"cores":[],"resizing":null,"earlier":[]}],"rerun_of":null,"cancel_reason":null,"outcome":null,"exit_code":null,"message":"","planned_on":""}','{"steps":[{"command":["sh","-c","echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 3"],"env":{},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"uncollected","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":1,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null}');
INSERT INTO "containers" VALUES(5,'local-dz642-o8k2fcq1578iaky','admin','local-subms-tub3zn4jgtzs4ni','rebooted','Running',1.79822997867942786214e+09,NULL,'{"attempts":[{"id":"869f4c9b665117efb5af7072","cloud":"default","instance":"lo-38a2accdc1c1","instance_type":"small","price":0.01,"locked_at":1798229978.6836073,"started_at":1798229978.7024078,"finished_at":null,"result":null,"reason":"it had room, and no other could be bought: MaxInstances (1) is reached","ram_bytes":1073741824,"share":0.125,"cores":[],"resizing":null,"earlier":[]}],"rerun_of":null,"cancel_reason":null,"outcome":null,"exit_code":null,"message":"","planned_on":""}','{"steps":[{"command":["sh","-c","echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 3"],"env":{},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"rebooted","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":1,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null}');
INSERT INTO "containers" VALUES(6,'local-dz642-rcd9rf9mm5a1p5c','admin','local-subms-tub3zn4jgtzs4ni','waiting','Queued',1.79822997867942786214e+09,NULL,'{"attempts":[],"rerun_of":null,"cancel_reason":null,"outcome":null,"exit_code":null,"message":"","planned_on":""}','{"steps":[{"command":["true"],"env":{},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"waiting","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":null,"labels":{},"after_any":["local-dz642-g2a7afi5mjodiax"],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null}');
INSERT INTO "containers" VALUES(7,'local-dz642-gb6bb9i73if3zhr','admin','local-subms-lr8v2pxtpfxswvt','task','Cancelled',1.79822998779386186598e+09,1.79822998779774951933e+09,'{"attempts":[],"rerun_of":null,"cancel_reason":null,"outcome":"cancelled","exit_code":null,"message":"cancelled by request","planned_on":""}','{"steps":[{"command":["cat"],"env":{},"image":"registry.invalid/none","workdir":"","stdin":"/shared/in","stdout":null,"stderr":null,"ignore_error":false},{"command":["false"],"env":{},"image":"registry.invalid/none","workdir":"","stdin":null,"stdout":null,"stderr":null,"ignore_error":true}],"resources":[100,1073741824,0,0],"name":"task","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":null,"labels":{"sample":"s1"},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[{"path":"/shared/in","url":null,"content":"text","optional":false}],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":["/shared"],"tes":{"document":{"name":"task","executors":[{"image":"registry.invalid/none","command":["cat"],"stdin":"/shared/in"},{"image":"registry.invalid/none","command":["false"],"ignore_error":true}],"inputs":[{"path":"/shared/in"}],"volumes":["/shared"],"tags":{"sample":"s1"}},"warnings":[]},"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null}');
CREATE TABLE finished_counts (
	state TEXT NOT NULL, 
	containers BIGINT NOT NULL, 
	PRIMARY KEY (state)
);
INSERT INTO "finished_counts" VALUES('Complete',2);
INSERT INTO "finished_counts" VALUES('Cancelled',1);
CREATE TABLE idempotency_keys (
	owner TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	fingerprint TEXT NOT NULL, 
	submission TEXT NOT NULL, 
	PRIMARY KEY (owner, "key")
);
INSERT INTO "idempotency_keys" VALUES('lab','1d33a7a3b60fcf996a941d8bd55660cd','3b171d54e33b639e2894f6998d25fe78f53e9c6be34903337425fb8966211d99','local-subms-kil127mz8ci8jcv');
INSERT INTO "idempotency_keys" VALUES('admin','first','4acb24d566bc4dd439f2292fe260adc8a935a76c815e566688a61f4b39407ca5','local-subms-mtauh4ivfpibmvq');
INSERT INTO "idempotency_keys" VALUES('admin','3e941054c738cc8955c046b22db81e98','b74f271a69a85db63f2529570aabec76e8c9f3c2399190a6b420afcc2dd638c8','local-subms-tub3zn4jgtzs4ni');
CREATE TABLE instances (
	token TEXT NOT NULL, 
	gone_at DOUBLE, 
	record TEXT NOT NULL, 
	PRIMARY KEY (token)
);
INSERT INTO "instances" VALUES('9c3120a76b9765dce7cd0be2de084e0977f21a0333f2d5788f7ddda25380cbe4',1.79822997839327263836e+09,'{"token":"9c3120a76b9765dce7cd0be2de084e0977f21a0333f2d5788f7ddda25380cbe4","cloud":"default","instance_type":"small","price":0.08,"created_at":1798229977.8164175,"instance_id":"lo-f54cca5f1b7d","intent":"run","host_key":"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIJXB1g7SdRYf9CEjulvoNCS8TuJt6ndDxrtQJaloY70J","shutdown_reason":"killed by the admin: killed by request","gone_at":1798229978.3932726,"driver":"loopback","image_id":"","owned":false,"reason":"for container local-dz642-5rcwooxaw5r575p: the least rent of the types that fit, to run 1 for an unknown time","location":{},"ready_at":1798229978.067274,"price_stated":false,"earlier_prices":[],"warm_changes":[],"pins":{},"user":null,"bought_as":{"name":"small","provider_type":"small","vcpus":8,"ram_bytes":34359738368,"price":0.08,"included_scratch_bytes":0,"added_scratch_bytes":0,"preemptible":false,"gpu":{"stack":"","driver_version":"","hardware_target":"","device_count":0,"vram_bytes":0,"model":""},"cloud":"default","image_id":"","arch":"amd64","root_disk_bytes":0,"usable_ram_bytes":null,"owned":false,"labels":[]},"last_moves":[[1798229977.816495,"booting","for container local-dz642-5rcwooxaw5r575p: the least rent of the types that fit, to run 1 for an unknown time"],[1798229978.0675197,"idle","it answered its first probe"],[1798229978.0689778,"running","container local-dz642-5rcwooxaw5r575p is on it"],[1798229978.2921417,"idle","its last container is stored"],[1798229978.3264246,"shutdown","killed by the admin: killed by request"]]}');
INSERT INTO "instances" VALUES('c398403f9e4ebfced80f8be3b94ba06ad57ca19ebce0a73de4ac4cde8795bc14',NULL,'{"token":"c398403f9e4ebfced80f8be3b94ba06ad57ca19ebce0a73de4ac4cde8795bc14","cloud":"default","instance_type":"small","price":0.08,"created_at":1798229978.4152045,"instance_id":"lo-38a2accdc1c1","intent":"hold","host_key":"@HOST_KEY@","shutdown_reason":null,"gone_at":null,"driver":"loopback","image_id":"","owned":false,"reason":"for container local-dz642-dhus42mywrm57fh: the least rent of the types that fit, to run 1 for an unknown time","location":{},"ready_at":1798229978.6405585,"price_stated":false,"earlier_prices":[],"warm_changes":[],"pins":{},"user":null,"bought_as":{"name":"small","provider_type":"small","vcpus":8,"ram_bytes":34359738368,"price":0.08,"included_scratch_bytes":0,"added_scratch_bytes":0,"preemptible":false,"gpu":{"stack":"","driver_version":"","hardware_target":"","device_count":0,"vram_bytes":0,"model":""},"cloud":"default","image_id":"","arch":"amd64","root_disk_bytes":0,"usable_ram_bytes":null,"owned":false,"labels":[]},"last_moves":[]}');
CREATE TABLE settings (
	name TEXT NOT NULL, 
	value TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "settings" VALUES('instance_set_id','8fac105c4477a4f8b54174675d84cfff');
INSERT INTO "settings" VALUES('leader','1798229977690 0');
INSERT INTO "settings" VALUES('ssh_public_key','@AUTHORIZED_KEY@');
INSERT INTO "settings" VALUES('spending','{"until":1798229987.7750592,"by_user":{"lab":591,"admin":63400},"unsettled":[[3,9223372036854775807]]}');
INSERT INTO "settings" VALUES('maintenance','{"mode":"paused","reason":"to be kept","since":1798229987.7847602}');
CREATE TABLE submissions (
	sequence INTEGER NOT NULL, 
	id TEXT NOT NULL, 
	owner TEXT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	name TEXT NOT NULL, 
	size INTEGER NOT NULL, 
	max_running INTEGER, 
	max_failures INTEGER, 
	rerun_of TEXT, 
	failed INTEGER NOT NULL, 
	cancelled INTEGER NOT NULL, 
	PRIMARY KEY (sequence)
);
INSERT INTO "submissions" VALUES(1,'local-subms-kil127mz8ci8jcv','lab',1.79822997775602889058e+09,'labs',1,NULL,NULL,NULL,0,0);
INSERT INTO "submissions" VALUES(2,'local-subms-mtauh4ivfpibmvq','admin',1.79822997841171097754e+09,'finished',1,NULL,NULL,NULL,0,0);
INSERT INTO "submissions" VALUES(3,'local-subms-tub3zn4jgtzs4ni','admin',1.79822997867942786214e+09,'alive, uncollected, rebooted, ...',4,NULL,NULL,NULL,0,0);
INSERT INTO "submissions" VALUES(7,'local-subms-lr8v2pxtpfxswvt','admin',1.79822998779386186598e+09,'task',1,NULL,NULL,NULL,0,1);
CREATE TABLE task_terms (
	block BIGINT NOT NULL, 
	term TEXT NOT NULL, 
	sequence BIGINT NOT NULL, 
	PRIMARY KEY (block, term, sequence)
)
 WITHOUT ROWID

;
INSERT INTO "task_terms" VALUES(0,'name task',7);
INSERT INTO "task_terms" VALUES(0,'state CANCELED',7);
INSERT INTO "task_terms" VALUES(0,'tag 4bf39782df2b2f0cf81c60d0',7);
INSERT INTO "task_terms" VALUES(0,'tag 68ea5899cbc3539a2d474f89',7);
CREATE INDEX containers_by_state ON containers (state, sequence);
CREATE INDEX containers_by_name ON containers (name, state, sequence);
CREATE INDEX containers_by_submission ON containers (submission, state, sequence);
CREATE INDEX containers_by_owner ON containers (owner, state, sequence) WHERE owner <> 'admin';
CREATE UNIQUE INDEX containers_by_uuid ON containers (uuid);
CREATE INDEX containers_by_owner_and_name ON containers (owner, name, state, sequence) WHERE owner <> 'admin';
CREATE INDEX submissions_by_owner ON submissions (owner, sequence) WHERE owner <> 'admin';
CREATE UNIQUE INDEX submissions_by_id ON submissions (id);
CREATE INDEX idempotency_keys_by_submission ON idempotency_keys (submission);
CREATE INDEX instances_by_gone_at ON instances (gone_at);
COMMIT;
